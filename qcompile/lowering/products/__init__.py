"""What every target shares about matmuls and convolutions: routes, geometry and epilogues."""
