"""All that touches the internals of transformers or PEFT: name conversions, loading and saving."""
