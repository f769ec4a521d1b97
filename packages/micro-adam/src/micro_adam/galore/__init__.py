"""GaLore (Zhao et al., 2024): any element-wise rule, run on low-rank images of the gradients."""
