"""Compares the event encoder with tensorboardX, which imports PyTorch."""

import struct

from tensorboardX.proto import event_pb2
from tensorboardX.record_writer import masked_crc32c

from webseg_jax.engine import tensorboard_events


def parse_events(data):
    while data:
        length, length_checksum = struct.unpack_from("<QI", data)
        payload = data[12 : 12 + length]
        assert length_checksum == masked_crc32c(data[:8])
        assert struct.unpack_from("<I", data, 12 + length)[0] == masked_crc32c(payload)
        yield event_pb2.Event.FromString(payload)
        data = data[16 + length :]


def test_encoded_events_parse_with_tensorboardx_protos():
    values = {"loss": 0.5, "n" * 200: -2.0}
    data = tensorboard_events.encode_header(300) + tensorboard_events.encode_scalars(20_000, values)
    version, session, scalars = parse_events(data)
    assert version.file_version == "brain.Event:2"
    assert (session.step, session.session_log.status) == (300, event_pb2.SessionLog.START)
    assert scalars.step == 20_000
    assert scalars.wall_time > 1e9
    assert {value.tag: value.simple_value for value in scalars.summary.value} == values
