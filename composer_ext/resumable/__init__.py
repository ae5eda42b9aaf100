"""Keep finished work in files, so that a restart repeats none of it."""
