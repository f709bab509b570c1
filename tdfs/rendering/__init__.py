"""Samples as people see them: in the viewer, in a notebook and in the terminal.

A sample becomes a `Preview` with a `Panel` for each value, which `markup` writes out as HTML.
However large a value is, a bounded part of it is read, and nothing is unpickled.
"""
