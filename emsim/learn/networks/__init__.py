"""Plain torch modules. Each is built from the shapes of one input and one output, and returns logits or values.

Class names, submodule names and keyword options are part of the stored formats. Model files contain the `state_dict`
keys and the options, and the file name of a checkpoint hashes `str(module)`.
"""
