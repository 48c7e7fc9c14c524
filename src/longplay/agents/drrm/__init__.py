"""DRRM (Chen, Jiang and Du, 2022) and DRR (Liu et al., 2018), which rank by a preference vector."""
