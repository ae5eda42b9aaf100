"""Tokenize data as a run does."""

from composer_ext.data.reading import sources
from composer_ext.data.tokenizing import domains


def tokenized(location, tokenizer, length, seed=0, reads="anything"):
    """Return the domains by name."""
    groups = domains.groups_of(sources.find_domains(location and str(location), reads), reads)
    return domains.prepare(groups, tokenizer, length, seed, pairs=reads == "pairs")


def first_domain(*arguments, **options):
    return next(iter(tokenized(*arguments, **options).values()))


def file_of(samples):
    [part] = samples.parts
    return part.file
