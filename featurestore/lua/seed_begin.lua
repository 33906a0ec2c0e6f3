--include state
--include clock
-- KEYS[2] counts the seeding's steps, and KEYS[3] holds the terms for live events: ARGV[2]. ARGV[3] is the expiry.
if not state then return {'emptied'} end
redis.call('SET', KEYS[2], 0, 'PX', ARGV[3])
redis.call('SET', KEYS[3], ARGV[2], 'PX', ARGV[3])
return now
