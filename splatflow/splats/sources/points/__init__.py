"""Points as inputs: LAS and LAZ, and the splats that stand for any points."""
