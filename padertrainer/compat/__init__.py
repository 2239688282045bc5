"""Support for padertorch's objects, files and names. Internal.

padertorch itself is imported only when a script asks for a name that is forwarded to it.
"""
