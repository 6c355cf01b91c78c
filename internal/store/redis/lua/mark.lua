-- Gives a field of a hash a value unless it has one, and returns the value that it has.
-- The arguments are the field, the value, and the milliseconds that the hash must last.

local found = redis.call('HGET', KEYS[1], ARGV[1])
if found then return found end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('PEXPIRE', KEYS[1], ARGV[3])
return ARGV[2]
