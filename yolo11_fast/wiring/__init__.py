"""How YOLO11's layers feed each other. The reference modules, the fused ones and the swaps all run this."""
