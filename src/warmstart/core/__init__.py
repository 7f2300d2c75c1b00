"""Plain values that every other layer shares: dtypes, memory, tensor views, trees and indexes."""
