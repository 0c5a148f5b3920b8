"""MRML nodes to and from the library's values, which are in LPS world coordinates."""
