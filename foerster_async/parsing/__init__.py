"""Takes apart what users give as data: mappings, lists, series and frames."""
