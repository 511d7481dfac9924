"""Every splat format and step. A new one is a module, and an entry in a table of this package.

The command line imports these to build its flags, so they import nothing heavy.
"""
