"""From a user's file to a `Table` of cells.

`reading` picks the format. A CSV file is decoded by `files`, checked by `quoting` and split by `delimited`. In it or in
a `workbook`, `layout` finds the header, and `tidying` and `totals` take out the rows that are not data. The table then
reads a column on request: `column` parses the cells, with `numbers` and `dates`, and `table` settles which decimal mark
or date order they are written in.
"""
