"""What some models need in order to train right: BOS, a balancing term, and a teacher with another table."""

import numpy as np
import pytest
import torch

from composer_ext.data.batching import microbatches
from composer_ext.data.tokenizing.examples import Example
from composer_ext.objectives.causal_lm import Teacher, pair_keys, summed_losses
from tests.support.models import largest_difference, save_model, tiny_model, token_ids
from tests.support.ranks import on_ranks
from tests.support.recipes import assert_trained, run_all, tiny, weights

EXPERTS = {"num_local_experts": 4, "num_key_value_heads": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_the_loss_of_a_mixture_of_experts_is_transformers_own_for_each_sequence(family):
    model = tiny_model(family, **EXPERTS).train()
    rows = [ids[:length] for ids, length in zip(token_ids(3), (16, 9, 5), strict=True)]
    expected = sum(model(ids[None], labels=ids[None]).loss * (len(ids) - 1) for ids in rows)
    expected_gradients = torch.autograd.grad(expected, list(model.parameters()), materialize_grads=True)
    examples = [Example.of(ids[:1].numpy(), ids[1:].numpy()) for ids in rows]
    for layout in ([[example] for example in examples], [examples]):
        total, cross_entropy, _ = summed_losses(model, microbatches.collate(layout), balancing_weight=0.5)
        assert total.item() == pytest.approx(expected.item(), rel=1e-5) and total > cross_entropy + 10
        gradients = torch.autograd.grad(total, list(model.parameters()), materialize_grads=True)
        assert largest_difference(dict(enumerate(gradients)), dict(enumerate(expected_gradients))) < 1e-3


@pytest.mark.slow
def test_the_balancing_term_trains_the_same_model_on_any_ranks(corpus, tmp_path):
    def command(name, model, *overrides):
        return tiny("continue_pretrain", tmp_path / model, corpus, tmp_path / name, *overrides)

    save_model(tmp_path / "on", "mixtral", **EXPERTS)
    save_model(tmp_path / "off", "mixtral", **{**EXPERTS, "output_router_logits": False})
    on_ranks(1, run_all, command("one", "on", "fsdp_config=null"), command("without", "off"))
    lean = ["device_train_microbatch_size=1", "memory.activation_checkpointing=true"]
    on_ranks(2, run_all, command("two", "on", *lean))
    assert largest_difference(weights(tmp_path / "one"), weights(tmp_path / "two")) < 1e-5
    assert largest_difference(weights(tmp_path / "one"), weights(tmp_path / "without")) > 1e-3


def test_the_padding_of_a_teachers_table_changes_nothing(pruned, source, corpus, tmp_path):
    teacher = tiny_model()
    teacher.resize_token_embeddings(320, mean_resizing=False)
    teacher.save_pretrained(save_model(tmp_path / "teacher"))
    on_ranks(1, run_all, tiny("prune", source, corpus, tmp_path / "run", f"distill.teacher={tmp_path / 'teacher'}"))
    assert largest_difference(weights(tmp_path / "run"), weights(pruned)) < 1e-5


@pytest.mark.slow
def test_a_mixture_of_experts_trains_with_lora_and_packing(examples, tmp_path):
    source = save_model(tmp_path / "source", "mixtral", **EXPERTS)
    settings = ["model.peft_config.r=2", "finetune.packing=true", "optimizer.lr=1e-2"]
    on_ranks(1, run_all, tiny("finetune", source, examples, tmp_path / "run", *settings))
    assert_trained(tmp_path / "run", start=source)


def test_a_token_that_the_teacher_does_not_know_is_learned_from_its_label():
    model, ids = tiny_model(), token_ids()
    ids[:, -1] = 0
    batch = {"input_ids": ids, "labels": ids.where(ids == 0, -100)}
    total, cross_entropy, _ = summed_losses(model, batch, Teacher(model, 1.0, untaught=torch.tensor([0])))
    assert total == cross_entropy > 1 > 1e-5 > summed_losses(model, batch, Teacher(model, 1.0))[0]


def test_around_a_word_that_trimming_split_the_label_counts_alone():
    ids = torch.tensor([[5, 6, 7, 8, 9, 10, 11, 12]])
    teacher = Teacher(tiny_model(), 1.0, split_pairs=pair_keys(torch.tensor([8, 11]), torch.tensor([9, 10])))
    batch = teacher.divided({"input_ids": ids, "labels": ids})
    predicted = {key: ids[0, batch[key] + 1].tolist() for key in ("untaught", "taught")}
    assert predicted == {"untaught": [8, 9, 10], "taught": [6, 7, 11, 12]}


@pytest.mark.parametrize("packed", [False, True])
def test_the_students_own_tokens_are_no_labels_and_its_repeats_become_less_likely(packed):
    student, teacher = tiny_model(), tiny_model(seed=1)
    given = Example.of(np.array([3, 4]), np.array([5, 6]))
    own = given.ending_in([7, 8, 9], is_own=True)._replace(avoided={4: 9})
    given = given._replace(avoided={3: 5})
    batch = microbatches.collate([[own, given]] if packed else [[own], [given]])
    total = summed_losses(student, batch, Teacher(teacher, weight=0.25))[0]

    def predictions(example):
        ids = torch.tensor(example.ids)[None]
        log_p, log_q = (model(ids).logits[0, 1:-1].log_softmax(1) for model in (student, teacher))
        return log_p, (log_q.exp() * (log_q - log_p)).sum(1)

    (own_log_p, own_kl), (log_p, kl) = predictions(own), predictions(given)
    expected = own_kl[:2].sum() + 0.25 * kl.sum() - 0.75 * (log_p[0, 5] + log_p[1, 6])
    expected -= 8 * sum((1 - avoided.exp()).log() for avoided in (own_log_p[2, 9], log_p[1, 5]))
    gradients = (torch.autograd.grad(loss, list(student.parameters())) for loss in (total, expected))
    torch.testing.assert_close(total, expected)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
