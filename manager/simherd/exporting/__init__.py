"""Writes any torch policy as a model that Unity runs.

`routes` drives it. A module that has no ONNX form of its own is traced by one of torch's exporters,
with some layers written out (`layer_rewrites`). The traced nodes are copied into our graph in the
forms that Unity's engines run rightly (`graph_rewrites`). The result must then pass the rules of
`unity_models`, and give the policy's own actions (`comparison`).
"""
