import pytest
import torch
import torch.nn.functional as F
from transformers.modeling_outputs import CausalLMOutput

from composer_ext.memory import head, loss
from composer_ext.models.labels import next_tokens
from composer_ext.models.logits import Transform
from composer_ext.objectives.causal_lm import Teacher, summed_losses
from tests.support.models import tiny_model, token_ids


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("teachers_table", [11, 9, 14])
@pytest.mark.parametrize("temperature", [1.0, 2.5])
@pytest.mark.parametrize("transform", [Transform(), Transform(0.5), Transform(2.0, cap=1.5)], ids=str)
def test_the_loss_and_its_gradients_equal_the_plain_formula(
    share, whole, teachers_table, temperature, transform, monkeypatch
):
    monkeypatch.setitem(loss.LOGITS_AT_ONCE, "cpu", 33)
    torch.manual_seed(0)
    inputs = [torch.randn(*size, requires_grad=True) for size in ((10, 4), (11, 4), (11,))]
    teacher = loss.Logits(torch.randn(10, 6), torch.randn(teachers_table, 6), None, transform)
    labels = torch.tensor([1, 2, -100, 4, 5, 6, -100, 8, 9, 10])

    logits, wanted = transform(F.linear(*inputs)), transform(F.linear(*teacher[:2]))
    entropy = F.cross_entropy(logits, labels, reduction="sum")
    shared = min(11, teachers_table)
    log_p, log_q = ((each[labels >= 0, :shared] / temperature).log_softmax(1) for each in (logits, wanted))
    divergence = temperature**2 * F.kl_div(log_p, log_q, reduction="sum", log_target=True)
    expected = (1 - share) * entropy + share * divergence
    student = loss.Logits(transform(F.linear(*inputs))) if whole else loss.Logits(*inputs, transform)
    total, cross_entropy = loss.token_loss(student, labels, teacher, share, temperature=temperature)
    torch.testing.assert_close((total, cross_entropy), (expected, entropy))
    torch.testing.assert_close(torch.autograd.grad(total / 3, inputs), torch.autograd.grad(expected / 3, inputs))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("phi", {"hidden_size": 64}),
        ("gemma2", {}),
        ("granite", {}),
        ("cohere", {}),
    ],
)
def test_a_model_that_alters_its_logits_gives_its_own_loss_and_gradients_in_parts(family, changes):
    model, ids = tiny_model(family, **changes), token_ids()
    total, _, count = summed_losses(model, {"input_ids": ids, "labels": ids})
    stock, weights = model(ids, labels=ids, use_cache=False).loss, list(model.parameters())
    torch.testing.assert_close(total / count, stock)
    torch.testing.assert_close(torch.autograd.grad(total / count, weights), torch.autograd.grad(stock, weights))

    logits = head.logits_of(model, {"input_ids": ids})
    assert logits.hidden.shape[1] == model.config.hidden_size
    labels = next_tokens(ids)
    ours = -loss.log_probabilities(logits, labels).sum() / int(count)
    stock = model(ids, labels=ids, use_cache=False).loss
    torch.testing.assert_close(torch.autograd.grad(ours, weights), torch.autograd.grad(stock, weights))


def test_a_model_that_does_something_unknown_to_its_logits_has_them_computed_whole():
    model, ids = tiny_model(), token_ids()
    stock = model.forward
    model.forward = lambda **inputs: CausalLMOutput(logits=stock(**inputs).logits.sin())
    for _ in range(2):
        total, _, _ = summed_losses(model, {"input_ids": ids, "labels": ids})
        logits = model(input_ids=ids).logits.flatten(0, 1)
        torch.testing.assert_close(total, F.cross_entropy(logits, next_tokens(ids), reduction="sum"))


def test_a_backward_hook_on_the_head_does_not_bring_back_the_full_logits():
    model, ids = tiny_model(), token_ids()
    model.lm_head.register_full_backward_hook(lambda *_: None)
    total, _, _ = summed_losses(
        model, {"input_ids": ids, "labels": ids}, Teacher(tiny_model(seed=1), 1.0, hidden_weight=1.0)
    )
    total.backward()
    assert head._is_understood[model.lm_head]
    assert model.lm_head.weight.grad.any()
