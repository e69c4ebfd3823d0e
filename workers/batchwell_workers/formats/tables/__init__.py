"""Reading table files once, into rows that can be gathered in any order. Only the scan imports pyarrow."""
