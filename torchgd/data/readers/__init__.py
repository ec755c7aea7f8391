"""From a user's file to a `Table` of cells.

`reading` picks the format. A CSV file is decoded by `files`, checked by `quoting`, split by `delimited`, and rid of its
titles and totals by `layout`. The table then reads a column on request: `column` parses the cells, with `numbers` and
`dates`, and `table` settles which decimal mark or date order they are written in.
"""
