"""Takes apart what users give as data: mappings, lists, series and frames.

It needs only names and plates, so the compiler reads `design=` with it before a model exists.

1. `containers` opens the series and frames of other libraries, and `headings` resolves their keys.
2. `nesting` walks the input, and gives a column for each site. On the way `labels` follows pandas
   indexes, and `long_tables` turns columns of group labels into `Ragged` values.
3. `arrangement` gives each member of each plate its place in padded arrays.

`data.table_reader` then converts the cells to their sites' types, and checks them.
"""
