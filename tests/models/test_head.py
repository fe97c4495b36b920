import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from oellm.loss import padding
from oellm.loss.fused import FusedLoss
from oellm.models.head import Head


def case(dtype=torch.float32):
    torch.manual_seed(0)
    head = Head(8, 101).to(dtype)
    torch.nn.init.normal_(head.weight)
    labels = torch.randint(101, (3, 17)).masked_fill(torch.rand(3, 17) < 0.3, -100)
    return head, torch.randn(3, 17, 8, dtype=dtype, requires_grad=True), labels


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("chunk_tokens", [1, 16, 1000])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2)])
@pytest.mark.parametrize("z_loss", [0.0, 0.03])
def test_the_fused_loss_and_its_gradients_are_the_plain_ones(
    monkeypatch, compiled, chunk_tokens, dtype, tolerance, z_loss
):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: compiled)
    monkeypatch.setattr("oellm.loss.fused.CACHED_VALUES", 3 * 101)  # So that a chunk is worked on in parts.
    head, hidden, labels = case(dtype)
    head.loss_function = FusedLoss(chunk_tokens, z_loss)
    logits = head(hidden).float()
    entropy = functional.cross_entropy(logits.mT, labels, reduction="none")
    squared_log = logits.logsumexp(dim=-1).square() * (labels >= 0)
    plain = (entropy + z_loss * squared_log).sum()
    fused, by_token = head(hidden, labels)
    torch.testing.assert_close(by_token, {"loss": entropy, "z_loss": squared_log})
    torch.testing.assert_close(fused, plain)
    gradients = [torch.autograd.grad(loss / 3, [hidden, head.weight]) for loss in (fused, plain)]
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=tolerance)
    with torch.no_grad():
        assert head(hidden, labels).total == fused


def test_the_full_logits_never_exist():
    head, hidden, labels = case()
    head.loss_function, sizes = FusedLoss(10), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            sizes.extend(each.numel() for each in (result if isinstance(result, list) else [result]))
            return result

    with Watch():
        head(hidden, labels).total.backward()
    assert max(sizes) == 10 * 101


def test_a_batch_without_labels_has_no_loss_and_no_gradient():
    head, hidden, labels = case()
    head.loss_function = FusedLoss(16)
    loss = head(hidden, torch.full_like(labels, -100)).total
    loss.backward()
    assert loss == 0 and not hidden.grad.any() and not head.weight.grad.any()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_padding_the_vocabulary_changes_no_score_and_no_gradient(monkeypatch, compiled, training):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: compiled)
    head, hidden, labels = case()
    with torch.no_grad():  # Every real logit is negative, so a logit of padding that stayed 0 would be the highest.
        head.weight.abs_().neg_()
        hidden.abs_()
        labels[0] = head(hidden)[0].argmax(dim=-1)
    head.loss_function = FusedLoss(16, z_loss=0.03)
    head.train(training)

    def results():
        loss, by_token = head(hidden, labels)
        return by_token, torch.autograd.grad(loss, [hidden, head.weight]) if training else ()

    unpadded = results()
    monkeypatch.setattr(padding, "PADDING_DEVICES", ("cpu",))
    assert len(padding.pad_vocabulary(head.weight)) == 128
    torch.testing.assert_close(results(), unpadded)
