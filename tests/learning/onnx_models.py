"""Runs exported models, and describes them."""

import numpy as np
import onnxruntime

# Those of ML-Agents' own exports.
KNOWN_GOOD_OPERATORS = frozenset(
    """
    Add ArgMax Cast Clip Concat Constant Conv Div Exp Gemm Identity LeakyRelu Less Log LSTM MatMul
    MaxPool Mul Multinomial Pow RandomNormalLike ReduceMean ReduceSum Relu Reshape Sigmoid Slice
    Softmax Sqrt Squeeze Sub Tanh Transpose Unsqueeze
    """.split()  # noqa: SIM905
)


def run_model(model, observations, action_mask, memory=None):
    onnxruntime.set_seed(0)
    session = onnxruntime.InferenceSession(model)
    feed = {f"obs_{index}": values for index, values in enumerate(observations)}
    if action_mask.size:
        feed["action_masks"] = (~action_mask).astype(np.float32)
    if memory is not None:
        feed["recurrent_in"] = memory[:, None]
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def interface(model):
    def described(values):
        tensors = {value.name: value.type.tensor_type for value in values}
        return {
            name: (tensor.elem_type, [dim.dim_value or "batch" for dim in tensor.shape.dim])
            for name, tensor in tensors.items()
        }

    return described(model.graph.input), described(model.graph.output)
