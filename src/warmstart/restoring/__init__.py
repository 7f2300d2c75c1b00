"""Live objects to trees and back. Nothing here touches a file."""
