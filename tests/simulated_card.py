"""A simulated CUDA device: `pytest --simulated-card -m cuda`.

A tensor on it is a CPU tensor whose storage carries a mark. It says that it is on "cuda:0", and obeys CUDA's rules:
it cannot be mixed with CPU tensors, read by NumPy or drawn by a CPU generator, and each operator must have a CUDA
kernel in this build of torch. Products are rounded as TF32 would round them, when that is allowed. Nothing is
asynchronous, and neither Triton nor CUDA graphs run here.
"""

import threading
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CARD = torch.device("cuda", 0)
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
ACROSS_DEVICES = {"copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type"}


class _Thread(threading.local):
    copying = False  # between the devices
    differentiating = False  # something on the card
    stream = None


_thread = _Thread()


def _storages(tensor):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if tensor.layout == torch.strided:
            return [tensor.untyped_storage()]
        tensor = tensor.detach()
        if tensor.layout == torch.sparse_coo:
            parts = tensor._values(), tensor._indices()
        elif tensor.layout == torch.sparse_csr:
            parts = tensor.values(), tensor.crow_indices(), tensor.col_indices()
        else:
            parts = tensor.values(), tensor.ccol_indices(), tensor.row_indices()
        return [part.untyped_storage() for part in parts]


def _on_card(value):
    return isinstance(value, Tensor) and hasattr(_storages(value)[0], "on_card")


def _marked(value):
    for storage in _storages(value) if isinstance(value, Tensor) else ():
        storage.on_card = True
    return value


def _is_card(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


@contextmanager
def _set(name, value):
    before = getattr(_thread, name)
    setattr(_thread, name, value)
    try:
        yield
    finally:
        setattr(_thread, name, before)


def _moved(tensor, to_card, **options):
    options = {name: value for name, value in options.items() if value is not None}
    if _on_card(tensor) == to_card:
        return tensor.to(**options) if options else tensor
    with _set("copying", True):
        copy = tensor.to(**{**options, "copy": True})
        copy = copy if copy.layout == torch.strided else copy.clone()
    return _marked(copy) if to_card else copy


def _as_tf32(value):
    if not isinstance(value, Tensor) or value.dtype != torch.float32 or value.layout != torch.strided:
        return value
    return ((value.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def _check(operator, name, args, kwargs, tensors):
    layouts = {tensor.layout for tensor in tensors} - {torch.strided}
    key = "CUDA" if not layouts else "SparseCUDA" if layouts == {torch.sparse_coo} else "SparseCsrCUDA"
    if torch.version.cuda and not torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), key):
        raise NotImplementedError(f"{operator} has no {key} kernel")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a 'cuda' device type for the generator of {operator}")
    if name in {*PRODUCTS, "mv", "dot"} and not (tensors[0].is_floating_point() or tensors[0].is_complex()):
        raise NotImplementedError(f"{operator} is not implemented for integers on CUDA")
    if name in ACROSS_DEVICES or _thread.differentiating:
        return
    # CUDA takes CPU scalars, and CPU indices into its own tensors.
    indices = args[1] if name in ("index", "index_put", "index_put_") and _on_card(args[0]) else ()
    strays = [
        tensor
        for tensor in tensors
        if not _on_card(tensor) and (tensor.dim() or name in ("stack", "cat")) and all(tensor is not i for i in indices)
    ]
    if strays or (name.endswith("_") and not _on_card(tensors[0])):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} found cuda:0 and cpu")


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if _thread.copying or not (any(map(_on_card, tensors)) or _thread.differentiating):
            return operator(*args, **kwargs)
        # CUDA takes lists that lie on both devices one tensor at a time.
        if name.startswith("_foreach_") and isinstance(args[0], list) and not all(map(_on_card, args[0])):
            for own in zip(*(given for given in args if isinstance(given, list)), strict=True):
                if any(map(_on_card, own)):
                    _check(operator, name, args, kwargs, [value for value in own if isinstance(value, Tensor)])
            results = operator(*args, **kwargs)
            for old, new in zip(args[0], results or (), strict=False):
                _marked(new if _on_card(old) else None)
            return results
        _check(operator, name, args, kwargs, tensors)
        if name in PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
            args = (*args[:-2], *map(_as_tf32, args[-2:]))
        results = operator(*args, **kwargs)
        for result in () if name in ACROSS_DEVICES else tree_leaves(results):
            _marked(result)
        return results


class _Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        kwargs.pop("pin_memory", None)
        here = bool(args) and _on_card(args[0])
        if name == "__get__":
            answers = {"device": CARD, "is_cpu": False, "is_cuda": True} if here else {}
            attribute = getattr(function.__self__, "__name__", "")
            return answers[attribute] if attribute in answers else function(*args)
        if name in ("numpy", "__array__") and here:
            if not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            return _moved(args[0].detach(), False).numpy(force=True)
        if function in (Tensor.cpu, Tensor.cuda):
            return _moved(args[0], function is Tensor.cuda)
        if function is Tensor.to or (function is torch.as_tensor and isinstance(args[0], Tensor)):
            for given in (*args[1:], kwargs.pop("device", None)):
                if isinstance(given, Tensor):
                    here, kwargs["dtype"] = _on_card(given), given.dtype
                elif isinstance(given, torch.dtype):
                    kwargs["dtype"] = given
                elif isinstance(given, str | torch.device):
                    here = _is_card(given)
            return _moved(args[0], here, **kwargs)
        if name == "__deepcopy__" and here:
            with _set("copying", True):
                copy = _marked(function(*args, **kwargs))
            _marked(copy.grad)
            return copy
        if name == "__reduce_ex__" and here:
            raise RuntimeError("A CUDA tensor was pickled. It would not load on a machine without that card.")
        if name in ("backward", "grad"):
            with _set("differentiating", any(map(_on_card, tree_leaves(args)))):
                return function(*args, **kwargs)
        device = kwargs.get("device") if function not in (torch.device, torch._C._nn._parse_to) else None
        if device is not None and _is_card(device):
            if kwargs.get("generator") is not None:
                raise RuntimeError(f"Expected a 'cuda' device type for the generator of {name}")
            result = function(*args, **{**kwargs, "device": "cpu"})
            return _marked(result.clone() if function is torch.as_tensor else result)  # or NumPy's memory is marked
        result = function(*args, **kwargs)
        if name.startswith("_foreach_") and name.endswith("_"):
            torch._C._increment_version(args[0])  # which torch leaves out under a dispatch mode
        return _marked(result) if name == "new_tensor" and here and device is None else result


class _Stream:
    def __init__(self, device=None):
        self.device = CARD

    def wait_stream(self, other):
        pass

    def is_capturing(self):
        return False

    def synchronize(self):
        pass


def install():
    """For the rest of this process, and in every thread that it starts."""
    default, run = _Stream(), threading.Thread.run
    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: "simulated card",
        "get_device_capability": lambda device=None: (7, 0),  # too old for Triton
        "get_rng_state": lambda device=None: torch.zeros(16, dtype=torch.uint8),
        "is_current_stream_capturing": lambda: False,
        "Stream": _Stream,
        "current_stream": lambda device=None: _thread.stream or default,
        "set_stream": lambda stream: setattr(_thread, "stream", stream),
        "stream": lambda stream: _set("stream", stream),
    }
    stand_ins |= {name: lambda *given: None for name in ("synchronize", "set_device", "set_rng_state")}
    for name, stand_in in stand_ins.items():
        setattr(torch.cuda, name, stand_in)

    torch.accelerator.current_stream = torch.cuda.current_stream

    def run_with_the_card(thread):
        with _Functions(), _Operators():
            run(thread)

    threading.Thread.run = run_with_the_card
    _Functions().__enter__()
    _Operators().__enter__()
