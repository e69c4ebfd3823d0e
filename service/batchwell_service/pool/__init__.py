"""Starting, watching and replacing worker processes."""
