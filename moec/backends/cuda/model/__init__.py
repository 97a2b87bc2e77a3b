"""The model of a GPU's memory and copy engine that both simulators share."""
