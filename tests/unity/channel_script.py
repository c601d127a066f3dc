"""The same calls for our side channels and, run as a program, for the official ones."""

import json
import struct
import uuid

RAW = uuid.UUID("00112233-4455-6677-8899-aabbccddeeff")
KEY = struct.pack("<i", 3) + b"Key"


def transcript(classes, pack):
    """`classes` maps names to classes; `pack` gives a channel's queued messages in their frames."""
    engine = classes["EngineConfigurationChannel"]()
    engine.set_configuration(classes["EngineConfig"].default_config())
    engine.set_configuration_parameters(width=640, height=480, time_scale=2.5)
    engine.set_configuration_parameters(quality_level=0, capture_frame_rate=0)

    parameters = classes["EnvironmentParametersChannel"]()
    parameters.set_float_parameter("gravity", -9.81)
    parameters.set_uniform_sampler_parameters("mass", 0.5, 10, 7)
    parameters.set_gaussian_sampler_parameters("size", 1, 0.1, -1)
    parameters.set_multirangeuniform_sampler_parameters("", [(1, 2), (5, 9.5)], 2**31 - 1)

    properties = classes["FloatPropertiesChannel"]()
    properties.set_property("wind", 0.25)
    properties.on_message_received(classes["IncomingMessage"](KEY + struct.pack("<f", 0.1)))

    stats = classes["StatsSideChannel"]()
    for method in range(4):
        stats.on_message_received(classes["IncomingMessage"](KEY + struct.pack("<fi", 0.3, method)))

    raw = classes["RawBytesChannel"](RAW)
    raw.send_raw_data(bytearray())
    raw.send_raw_data(bytearray(b"\0\xff"))
    message = classes["OutgoingMessage"]()
    kinds = {"bool": True, "int32": -5, "float32": 0.1, "float32_list": [1, 2.5], "string": "a b"}
    for kind, value in kinds.items():
        getattr(message, f"write_{kind}")(value)
    raw.queue_message_to_send(message)
    incoming = classes["IncomingMessage"](bytes(message.buffer))
    channels = engine, parameters, properties, stats, raw
    return {
        "ids": [str(channel.channel_id) for channel in channels],
        "sent": [pack(channel).hex() for channel in channels],
        "read, then past the end": [getattr(incoming, f"read_{kind}")() for kind in [*kinds] * 2],
        "properties": properties.get_property_dict_copy(),
        "stats": [[value, method.name] for value, method in stats.get_and_reset_stats()["Key"]],
    }


def official_transcript():
    from mlagents_envs.side_channel import (
        engine_configuration_channel,
        environment_parameters_channel,
        float_properties_channel,
        raw_bytes_channel,
        stats_side_channel,
    )
    from mlagents_envs.side_channel.side_channel_manager import SideChannelManager

    classes = {
        **vars(engine_configuration_channel),
        **vars(environment_parameters_channel),
        **vars(float_properties_channel),
        **vars(raw_bytes_channel),
        **vars(stats_side_channel),
    }
    return transcript(
        classes, lambda one: SideChannelManager([one]).generate_side_channel_messages()
    )


if __name__ == "__main__":
    print(json.dumps(official_transcript()))
