"""Lung segmentation from CT, by anatomy alone."""
