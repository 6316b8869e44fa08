"""Compression of one rank's gradients."""

import torch

from potluck.parallel.sync.gradient_encoder import GradientEncoder, decode
from potluck.utils import wire


def round_trip(encoder, gradient, is_embedding=False):
    assert encoder.begin([gradient])
    message = wire.encode(encoder.encode(0, gradient, is_embedding))
    return decode([wire.decode(message)], gradient), len(message)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def test_a_low_rank_gradient_arrives_nearly_whole_in_a_small_message():
    gradient = noise(768, 20) @ noise(20, 768, seed=1)
    received, size = round_trip(GradientEncoder(), gradient)
    assert (received - gradient).norm() < 0.02 * gradient.norm()
    assert size < gradient.nbytes / 45


def test_what_is_missed_is_sent_later():
    encoder, gradient = GradientEncoder(), noise(160, 16, 3, 3)
    received = [round_trip(encoder, gradient)[0] for _ in range(60)]
    assert (received[0] - gradient).norm() > 0.6 * gradient.norm()
    assert (sum(received) / 60 - gradient).norm() < 0.06 * gradient.norm()


def test_a_spike_is_not_replayed():
    encoder = GradientEncoder()
    round_trip(encoder, 1000 * noise(256, 256))
    received, _ = round_trip(encoder, calm := noise(256, 256, seed=1))
    assert received.norm() < calm.norm()


def test_an_embedding_sends_the_rows_that_were_used():
    gradient = torch.zeros(30000, 128)
    gradient[[5, 29999]] = noise(2, 128) * torch.tensor([[1.0], [1e-6]])
    received, size = round_trip(GradientEncoder(), gradient, is_embedding=True)
    assert ((received - gradient).abs() <= gradient.abs().amax(1, keepdim=True) / 253).all()
    assert size < 400
    assert torch.equal(round_trip(GradientEncoder(), gradient.to_sparse(1))[0].to_dense(), gradient.bfloat16().float())
    assert not round_trip(GradientEncoder(), 0 * gradient, is_embedding=True)[0].any()


def test_a_thin_matrix_goes_whole_in_a_byte_a_value():
    gradient = noise(77, 12, 8, 8)
    received, size = round_trip(GradientEncoder(), gradient)
    assert (received - gradient).norm() < 0.01 * gradient.norm()
    assert size < 1.02 * gradient.numel()


def test_zero_and_infinite_gradients_leave_the_encoder_sound():
    encoder, gradient = GradientEncoder(), noise(128, 4) @ noise(4, 128)
    assert not round_trip(encoder, torch.zeros(128, 128))[0].any()
    assert not encoder.begin([gradient * torch.inf])
    assert (round_trip(encoder, gradient)[0] - gradient).norm() < 0.02 * gradient.norm()
