"""Reading what users give as inputs: folders, lists, tables and sweeps."""
