"""Layers, encoders and action heads.

A module's `forward` is its definition. Its other forms stand beside that, in the same class:

- `to_onnx` adds it to the graph that Unity runs.
- `to_numpy` gives a function for acting, since on a few rows a torch call costs more than its
  arithmetic.
- `to_backprop` gives a function that returns the outputs, and a `backward` function that writes out
  their gradients, since on a small minibatch autograd's bookkeeping takes as long as the
  arithmetic. It holds plain views of the parameters and their `.grad`, which must stay in place.

The last two are used only where `is_built_in` holds. In tests/learning, test_forms.py and
test_gradients.py hold every form against `forward`.
"""
