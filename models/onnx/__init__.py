"""Other people's streaming ONNX models: which ports and axes mean what, and how to call them."""
