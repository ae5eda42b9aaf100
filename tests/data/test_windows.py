"""Text is cut into windows."""

import numpy as np
import pytest
from tokenizers import processors

from tests.support.data import file_of, first_domain
from tests.support.models import tiny_tokenizer


@pytest.mark.parametrize("length", [2, 3, 16, 37])
def test_every_window_begins_with_one_bos_and_no_token_is_skipped(length, corpus):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", bos)]
    )
    for part in ("train", "held_out"):
        windows = getattr(first_domain(corpus, tokenizer, length), part)
        rows = np.stack([windows[index] for index in range(len(windows))])
        assert rows.shape[1] == length and (rows[:, 0] == bos).all() and (rows[:, 1] != bos).all()
        stream = file_of(windows).read(0, file_of(windows).size)[1:]
        for number, row in enumerate(rows):
            text = stream[number * (length - 1) :]
            assert (row[1:] == text[int(text[0] == bos) :][: length - 1]).all()
