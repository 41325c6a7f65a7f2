"""Calls as operators of torch's graphs. This is imported only once torch is."""
