"""What the swaps of predictors and validators are made of: NMS, masks, matching and the replayed network."""
