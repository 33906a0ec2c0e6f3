-- ARGV[1] is the new origin. Each table's commit is a pair of its version and checksum, and never goes back.
local new, old = cjson.decode(ARGV[1]), redis.call('GET', KEYS[1])
for name, commit in pairs(old and cjson.decode(old).commits or {}) do
  if not new.commits[name] or new.commits[name][1] < commit[1] then new.commits[name] = commit end
end
return redis.call('SET', KEYS[1], cjson.encode(new))
