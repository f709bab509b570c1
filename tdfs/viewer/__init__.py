"""`tdfs serve`: an index as pages in a browser, on this machine alone.

`site` has the pages, `background` does their slow work, and `server` listens and keeps other sites
out. What a sample looks like is left to `tdfs.rendering`.
"""
