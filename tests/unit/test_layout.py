import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fedmq.shared.layout import Layout
from fedmq.shared.serde import bundle

SMALL = arrays.arrays(st.sampled_from(["f4", "f8", "i8", "c8", "?"]), arrays.array_shapes(min_dims=0, min_side=0))
TENSORS = st.lists(SMALL | st.just(np.ones((200, 100), np.float32).T), max_size=8)


@given(TENSORS, st.sets(st.integers(0, 7)))
def test_tensors_come_back_from_their_arrays_as_they_were(values, trainable):
    tensors, trainable = {f"t{at}": value for at, value in enumerate(values)}, {f"t{at}" for at in trainable}
    layout = Layout(**bundle.deserialize(bundle.serialize(Layout.of(tensors, trainable).stored())))
    packed = dict(layout.packed(tensors))
    found = layout.unpacked(packed)
    assert list(found) == list(tensors)
    for name, tensor in tensors.items():
        assert (found[name].dtype, found[name].shape, found[name].tobytes()) == (
            tensor.dtype,
            tensor.shape,
            tensor.tobytes(),
        )
    parameters = {name: packed[name] for name in layout.arrays_of(trainable & tensors.keys())}
    assert layout.unpacked(parameters).keys() == trainable & tensors.keys()


def test_small_tensors_travel_as_one_array_and_a_large_one_as_itself():
    tensors = {f"t{at}": np.zeros(100, np.float32) for at in range(60)} | {"large": np.zeros(10**6, np.float32)}
    packed = Layout.of(tensors, tensors).packed(tensors)
    assert len(packed) == 2 and packed["large"] is tensors["large"]
