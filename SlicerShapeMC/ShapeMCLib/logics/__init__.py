"""The parts of `ShapeMCLogic`."""
