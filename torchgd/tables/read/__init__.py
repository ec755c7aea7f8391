"""From a user's file to batches of cells.

`reading` picks the format. Each format's module first finds how the file is written (for CSV that is `dialect`, with
`heading`), and then splits every part of it alike into a `Table`. A table reads a column as its `schema` says, and
`column` does the parsing, with `numbers` and `dates`.
"""
