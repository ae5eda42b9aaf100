"""The three formats. Each module has the same two functions.

`write(snapshot, path)` is called on all ranks together, fails on all or none, and returns the files this rank wrote.
`read(path)` needs no other rank, and returns the checkpoint's tree with its tensors still on disk. The formats
that are folders also take `fetch`, which is given a file's name before it is opened and returns its path.
"""
