"""What a worker does with a plan: training with torch, scikit-learn or DP-SGD, and scoring."""
