"""Scorers, which rank items by their immediate reward, and the selection and calibration of their ensemble."""
