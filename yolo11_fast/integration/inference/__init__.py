"""What the swaps of predictors and validators are made of: NMS, matching and the replayed network."""
