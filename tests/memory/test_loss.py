import pytest
import torch
import torch.nn.functional as F

from composer_ext.memory import head, loss
from composer_ext.training.model import Teacher, summed_losses
from tests.support.models import tiny_model, token_ids


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("teachers_table", [11, 9, 14])
@pytest.mark.parametrize("temperature", [1.0, 2.5])
def test_the_loss_and_its_gradients_equal_the_plain_formula(share, whole, teachers_table, temperature, monkeypatch):
    monkeypatch.setitem(loss.LOGITS_AT_ONCE, "cpu", 33)
    torch.manual_seed(0)
    inputs = [torch.randn(*size, requires_grad=True) for size in ((10, 4), (11, 4), (11,))]
    teacher = loss.Logits(torch.randn(10, 6), torch.randn(teachers_table, 6))
    labels = torch.tensor([1, 2, -100, 4, 5, 6, -100, 8, 9, 10])

    logits, wanted = F.linear(*inputs), F.linear(*teacher)
    entropy = F.cross_entropy(logits, labels, reduction="sum")
    shared = min(11, teachers_table)
    log_p, log_q = ((each[labels >= 0, :shared] / temperature).log_softmax(1) for each in (logits, wanted))
    divergence = temperature**2 * F.kl_div(log_p, log_q, reduction="sum", log_target=True)
    expected = (1 - share) * entropy + share * divergence
    student = loss.Logits(F.linear(*inputs)) if whole else loss.Logits(*inputs)
    total, cross_entropy = loss.token_loss(student, labels, teacher, share, temperature=temperature)
    torch.testing.assert_close((total, cross_entropy), (expected, entropy))
    torch.testing.assert_close(torch.autograd.grad(total / 3, inputs), torch.autograd.grad(expected / 3, inputs))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("phi", {"hidden_size": 64}),
        ("gemma2", {"num_key_value_heads": 2, "head_dim": 4, "final_logit_softcapping": 1.0}),
    ],
)
def test_a_model_gives_its_own_loss_even_if_it_alters_its_logits(family, changes):
    model, ids = tiny_model(family, **changes), token_ids()
    total, _, count = summed_losses(model, {"input_ids": ids, "labels": ids})
    torch.testing.assert_close(total / count, model(ids, labels=ids, use_cache=False).loss)


def test_a_backward_hook_on_the_head_does_not_bring_back_the_full_logits():
    model, ids = tiny_model(), token_ids()
    model.lm_head.register_full_backward_hook(lambda *_: None)
    total, _, _ = summed_losses(
        model, {"input_ids": ids, "labels": ids}, Teacher(tiny_model(seed=1), 1.0, hidden_weight=1.0)
    )
    total.backward()
    assert model.lm_head not in head._alters_its_logits
    assert model.lm_head.weight.grad.any()
