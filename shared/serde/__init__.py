"""Bytes in, values out, and nothing ever unpickled.

`wire.proto` is the schema, `messages` mirrors it as frozen dataclasses, `codec` converts between the two, and
`bundle` puts large tensors in a file behind a manifest.
"""
