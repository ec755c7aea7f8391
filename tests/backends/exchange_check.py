"""Check a compiled epoch kernel for what the argument in `backends/cuda/exchange.py` relies on.

| Step of the argument | What the PTX must show |
|---|---|
| 1. A word that is taken is the right one | every access to a mailbox is a relaxed one of 64 bits, in the GPU's scope |
| 2. Every thread waits for its own words | each load of one is in a loop that ends only if all its words have the tag |
| 3. Every wait ends | on every path from a load of some tensor to a store into it, there is a barrier |

None of them depends on an order of the warps, so they hold for all orders. The third covers the weights too.
"""

import re
from collections import defaultdict
from typing import NamedTuple

REGISTER = r"%\w+"
ATOMIC_ACCESSES = {"ld.relaxed.gpu.global.b64", "atom.global.gpu.relaxed.exch.b64"}
NOT_ATOMIC = "a mailbox is not accessed atomically"
NO_WAIT = "a thread does not wait for its own words"
NO_BARRIER = "a store can overtake another warp's load"
UNTRACED = "an address comes from no argument"


class Instruction(NamedTuple):
    guard: str | None
    name: str
    operands: str

    @property
    def registers(self):
        return re.findall(REGISTER, self.operands)

    @property
    def address(self):
        """The register that points into global memory, if the instruction goes there."""
        if self.name.startswith(("ld", "st", "atom", "red.")) and ".global" in self.name:
            return re.search(rf"\[\s*({REGISTER})", self.operands)[1]
        return None


def parse(ptx):
    """The kernel's instructions, and the number of the one at each label."""
    body = ptx[ptx.index(".entry") : ptx.index("// -- End function")].partition("{")[2]
    body = re.sub(r"//.*|^\s*\.(loc|reg|pragma|local)\b.*", "", body, flags=re.MULTILINE)
    code, labels = [], {}
    for statement in body.split(";"):
        prefix, guard, name, operands = re.match(
            r"((?:[\s{}]|[$\w]+:(?!:))*)(?:@(!?%?\w+)\s+)?(\S*)\s*(.*)", statement, re.DOTALL
        ).groups()
        labels |= dict.fromkeys(re.findall(r"([$\w]+):", prefix), len(code))
        code.append(Instruction(guard, name, operands))
    return code, labels


def flow(instruction):
    """The places that an instruction writes, and those that it computes them from. Shared memory is one place."""
    if instruction.address or instruction.name.startswith("setp"):
        return [], []
    if instruction.name.startswith("ld.param") and instruction.name.endswith("64"):
        return instruction.registers, [int(re.search(r"_param_(\d+)", instruction.operands)[1])]
    if ".shared" in instruction.name:
        values = re.findall(REGISTER, re.sub(r"\[.*?\]", "", instruction.operands))
        return (["shared"], values) if instruction.name.startswith("st") else (values, ["shared"])
    count = len(re.findall(REGISTER, re.match(r"\{.*?\}|[^,]*", instruction.operands)[0]))
    return instruction.registers[:count], instruction.registers[count:]


def arguments_behind(code):
    """For each register, the numbers of the kernel's pointer arguments that its value may be computed from."""
    flows = [flow(instruction) for instruction in code]
    sources = defaultdict(set, {place: {place} for _, inputs in flows for place in inputs if isinstance(place, int)})
    changed = True
    while changed:
        changed = False
        for results, inputs in flows:
            found = set().union(*(sources[place] for place in inputs))
            for result in results:
                changed |= not found <= sources[result]
                sources[result] |= found
    return sources


def reachable_without_barrier(code, labels, start):
    seen, waiting = set(), [start + 1]
    while waiting:
        at = waiting.pop()
        if at in seen or at == len(code):
            continue
        seen.add(at)
        guard, name, operands = code[at]
        if name.startswith("bra"):
            waiting.append(labels[operands])
        if guard or not name.startswith(("bra", "ret", "bar.sync", "barrier.sync")):
            waiting.append(at + 1)
    return seen


def repeats(loop, words, tag):
    """Run a loop once for one lane, whose loads find these words. None if it does more than load and compare."""
    values, words = defaultdict(lambda: tag), iter(words)  # the tag is all that comes into it, but for addresses
    for instruction in loop[:-1]:
        result, *inputs = instruction.registers
        given = [values[register] for register in inputs]
        match instruction.guard, instruction.name, re.sub(REGISTER, "r", instruction.operands):
            case None, "ld.relaxed.gpu.global.b64", _:
                values[result] = next(words)
            case None, "mov.b64", "{r, r}, r":
                values[inputs[0]], values[result] = divmod(given[1], 1 << 32)
            case None, "mov.b32", "r, 0":
                values[result] = 0
            case None, "xor.b32", "r, r, r":
                values[result] = given[0] ^ given[1]
            case None, "or.b32", "r, r, r":
                values[result] = given[0] | given[1]
            case None, "redux.sync.max.u32", "r, r, -1":  # the other lanes can only make it wait longer
                values[result] = given[0]
            case None, "setp.ne.u32", "r, r, 0":
                values[result] = given[0] != 0
            case _:
                return None
    return values.get(loop[-1].guard)


def is_in_a_wait(code, labels, at):
    """Whether the load is in a loop that goes on while any one of its words is from another turn, and no longer."""
    end = next((later for later in range(at, len(code)) if code[later].name.startswith("bra")), None)
    if end is None or labels[code[end].operands] > at:
        return False
    loop = code[labels[code[end].operands] : end + 1]
    loads, tag = sum(bool(instruction.address) for instruction in loop), 7
    fresh = [tag << 32 | 0xFEDCBA98] * loads
    one_stale = [[*fresh[:i], turn << 32 | tag, *fresh[i + 1 :]] for i in range(loads) for turn in (0, tag - 2)]
    return repeats(loop, fresh, tag) is False and all(repeats(loop, words, tag) for words in one_stale)


def faults(ptx, mailboxes):
    """What is wrong with the kernel, and how many loads it has of a mailbox, which is the argument of that number."""
    code, labels = parse(ptx)
    sources = arguments_behind(code)
    tensors = {at: sources[own.address] for at, own in enumerate(code) if own.address}
    loads = {at for at in tensors if code[at].name.startswith("ld")}
    stores = tensors.keys() - loads
    of_mailboxes = {at for at in tensors if mailboxes in tensors[at]}
    stored = set().union(*(tensors[at] for at in stores))

    found = set()
    if not all(tensors.values()):
        found.add(UNTRACED)
    if any(code[at].name not in ATOMIC_ACCESSES for at in of_mailboxes):
        found.add(NOT_ATOMIC)
    if not all(is_in_a_wait(code, labels, at) for at in loads & of_mailboxes):
        found.add(NO_WAIT)
    for load in (at for at in loads if tensors[at] & stored):
        if any(tensors[load] & tensors[store] for store in stores & reachable_without_barrier(code, labels, load)):
            found.add(NO_BARRIER)
    return sorted(found), len(loads & of_mailboxes)
