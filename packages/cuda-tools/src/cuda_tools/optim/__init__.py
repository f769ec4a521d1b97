"""What all optimizers share: checkpoints, shards and the report of non-finite gradients."""
