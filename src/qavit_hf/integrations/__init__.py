"""Working with peft, bitsandbytes and accelerate."""
