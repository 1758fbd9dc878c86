"""The temperature rise of tissue, from Pennes's bioheat equation. docs/theory/heating.md gives the method."""
