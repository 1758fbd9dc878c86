"""Tables in CSV files and workbooks."""
