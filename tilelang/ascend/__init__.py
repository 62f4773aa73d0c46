"""The Ascend back end: PTODSL source for dav-3510, and a simulator that runs it."""
