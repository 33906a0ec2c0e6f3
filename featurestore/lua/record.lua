--include clock
-- KEYS: the partition's terms, and the user's live events. ARGV: a time, a surface and the JSON of each event.
-- Returns how many were new; or, with nothing written, {why, the index of the event}.
local DAY = 86400000000
local terms = redis.call('GET', KEYS[1])
if not terms then return {'off', 0} end
terms = cjson.decode(terms)
for at = 1, #ARGV, 3 do
  if ARGV[at + 1] ~= '' and not terms.surfaces[ARGV[at + 1]] then return {'surface', (at - 1) / 3} end
  if tonumber(ARGV[at]) > now + DAY then return {'future', (at - 1) / 3} end
end

local erased_at, added = tonumber(redis.call('ZSCORE', KEYS[2], 'erased')), 0
for at = 1, #ARGV, 3 do
  if tonumber(ARGV[at]) > (erased_at or 0) then added = added + redis.call('ZADD', KEYS[2], ARGV[at], ARGV[at + 2]) end
end
-- The mark of an erasure is older than every event, and stays.
redis.call('ZREMRANGEBYRANK', KEYS[2], erased_at and 1 or 0, -terms.keep - 1)
redis.call('PEXPIRE', KEYS[2], terms.expiry)
return added
